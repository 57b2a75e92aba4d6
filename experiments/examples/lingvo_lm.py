"""A character language model for Lingvo's own trainer, dense and pruned. It needs Lingvo.

    python -m lingvo.trainer --run_locally=cpu --mode=sync --logdir="$PWD/runs/lm" \\
        --model=compressproj_experiments.examples.lingvo_lm.Pruned

`Dense` is plain Lingvo. `Pruned` differs from it by `install()` and one dict.
"""

from pydoc_data import topics

import numpy as np
import tensorflow as tf
from lingvo import model_registry
from lingvo.core import base_input_generator, base_model_params, layers, py_utils, schedule
from lingvo.core.hyperparams import InstantiableParams
from lingvo.tasks.lm import layers as language
from lingvo.tasks.lm import model

from compressproj import lingvo as cpl

cpl.install()


class Manual(base_input_generator.BaseSequenceInputGenerator):
    """Random windows of Python's own manual, byte by byte."""

    @classmethod
    def Params(cls) -> InstantiableParams:
        p = super().Params()
        p.Define("part", (0.0, 0.9), "The shares of the text at which the windows begin and end.")
        p.Define("rows", 20, "The windows in a batch.")
        p.Define("window", 35, "The steps in a window.")
        p.tokenizer.vocab_size = 128
        return p

    def InfeedBatchSize(self) -> int:
        return self.params.rows

    def _InputBatch(self) -> py_utils.NestedMap:
        p = self.params
        text = np.frombuffer("".join(topics.topics.values()).encode("ascii", "replace"), np.uint8)
        text = text[int(p.part[0] * len(text)) : int(p.part[1] * len(text))]
        starts = tf.random.uniform([p.rows, 1], 0, len(text) - p.window, tf.int32)
        ids = tf.cast(tf.gather(text, starts + tf.range(p.window + 1)), tf.int32)
        ones = tf.ones([p.rows, p.window])
        counts = tf.fill([p.rows], p.window)
        return py_utils.NestedMap(
            ids=ids[:, :-1], labels=ids[:, 1:], weights=ones, paddings=1 - ones, word_count=counts
        )


@model_registry.RegisterSingleTaskModel
class Dense(base_model_params.SingleTaskModelParams):
    UNITS, VOCABULARY = 128, 128

    def Train(self) -> InstantiableParams:
        p = Manual.Params().Set(name="train")
        p.tokenizer.vocab_size = self.VOCABULARY
        return p

    def Test(self) -> InstantiableParams:
        return self.Train().Set(name="test", part=(0.9, 1.0), num_samples=200)

    def Task(self) -> InstantiableParams:
        p, units = model.LanguageModel.Params().Set(name="lm"), self.UNITS
        p.lm = language.RnnLm.CommonParams(self.VOCABULARY, emb_dim=units, rnn_dims=units)
        p.lm.emb = layers.SimpleEmbeddingLayer.Params().Set(
            vocab_size=self.VOCABULARY, embedding_dim=units, scale_sqrt_depth=True
        )
        p.train.Set(learning_rate=0.005, lr_schedule=schedule.Constant.Params(), max_steps=400)
        return p


@model_registry.RegisterSingleTaskModel
class Pruned(Dense):
    """Its LSTMs are pruned to 90% in blocks of 4×16, over the first 200 steps."""

    def Task(self) -> InstantiableParams:
        p = super().Task()
        for cell in p.lm.rnns.cell_tpl:
            cell.pruning_hparams_dict = {
                "target_sparsity": 0.9,
                "sparsity_function_end_step": 200,
                "block_height": 4,
                "block_width": 16,
            }
        return p
