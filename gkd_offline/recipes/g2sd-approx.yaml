description: An approximation of G2SD, not its code. Masked MSE on ImageNet, then training with labels and a live teacher.
extends: proteus-approx
stages:
  proxy:
    cls_weight: 0
    feat_weight: 0
    mask_ratio: 0.75
  model:
    teacher: $teacher
    distill_loss: mse
