description: One distilled encoder, and heads trained on shares of GTA5's labels.
extends: gta5-f2l
stages:
  model:
    grid:
      label_fraction: [1/16, 1/8, 1/4, 1]
