"""Self-supervised pretraining of an encoder with DINO."""
