"""Two small causal Conformers for Lingvo's trainer, which learn to repeat an earlier frame."""

import tensorflow as tf
from lingvo import model_registry
from lingvo.core import (
    base_input_generator,
    base_model,
    base_model_params,
    bn_layers,
    conformer_layer,
    py_utils,
    schedule,
)

from compressproj import lingvo as cpl

WIDTH, STEPS = 32, 30

cpl.install()


class Frames(base_input_generator.BaseInputGenerator):
    def _InputBatch(self):
        lengths = tf.random.uniform([8], 6, 13, tf.int32)
        paddings = 1 - tf.sequence_mask(lengths, 12, tf.float32)
        return py_utils.NestedMap(features=tf.random.normal([8, 12, WIDTH]), paddings=paddings)


class Delay(base_model.BaseTask):
    @classmethod
    def Params(cls):
        p = super().Params()
        p.Define("block", None, "The Conformer layer.")
        return p

    def __init__(self, params):
        super().__init__(params)
        self.CreateChildren("blocks", [self.params.block.Copy().Set(name=f"b{i}") for i in (0, 1)])

    def ComputePredictions(self, theta, batch):
        for block, own in zip(self.blocks, theta.blocks, strict=True):
            batch = block.FProp(own, batch)
        return batch

    def ComputeLoss(self, theta, predictions, batch):
        errors = tf.square(predictions.features[:, 1:] - batch.features[:, :-1])
        loss = tf.reduce_mean(errors * (1 - batch.paddings[:, 1:, None]))
        return {"loss": (loss, 1.0)}, {}


@model_registry.RegisterSingleTaskModel
class Blocks(base_model_params.SingleTaskModelParams):
    HPARAMS = {
        "prune_option": "compression",
        "compression_option": 10,
        "block_compression_factor": 4,
    }
    NORM = bn_layers.GroupNormLayer.Params().Set(num_groups=4)

    def Train(self):
        return Frames.Params().Set(name="train", batch_size=8)

    def Task(self):
        block = conformer_layer.ConformerLayer.CommonParams(
            input_dim=WIDTH,
            is_causal=True,
            atten_num_heads=2,
            atten_left_context=5,
            atten_right_context=0,
            kernel_size=3,
            fflayer_hidden_dim=2 * WIDTH,
            conv_norm_layer_tpl=self.NORM.Copy(),
        )
        p = Delay.Params().Set(name="delay", block=block)
        p.train.Set(learning_rate=0.01, lr_schedule=schedule.Constant.Params(), max_steps=STEPS)
        return cpl.compress(p, self.HPARAMS)


@model_registry.RegisterSingleTaskModel
class Pruned(Blocks):
    HPARAMS = {
        "target_sparsity": 0.75,
        "sparsity_function_end_step": 20,
        "pruning_frequency": 5,
        "block_height": 4,
        "block_width": 16,
    }
    NORM = bn_layers.BatchNormLayer.Params().Set(decay=0.9)
