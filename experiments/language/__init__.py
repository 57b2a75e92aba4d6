"""The main job: character language models, dense and compressed, trained side by side."""
