description: An approximation of Proteus, not its code. MSE on ImageNet alone, then the whole model is fine-tuned.
extends: gta5-f2l
stages:
  source_cache: null
  encoder: null
  proxy:
    loss: mse
  model:
    encoder: $proxy
    unfreeze: true
