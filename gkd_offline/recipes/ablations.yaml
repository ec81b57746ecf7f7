description: The paper's ablations on GTA5. All two-stage rows share two caches.
extends: gta5-f2l
stages:
  proxy:
    variants: &losses
      gkd: {}
      mse: {loss: mse}
      no-mask: {mask_weight: 0}
      no-cls: {cls_weight: 0}
      mask-25: {mask_ratio: 0.25}
      mask-75: {mask_ratio: 0.75}
  encoder:
    variants: *losses
  model:
    variants:
      frozen: {}
      unfrozen: {encoder: $encoder.gkd, unfreeze: true}
      undistilled: {encoder: $student, unfreeze: true}
      vanilla-kd: {encoder: $student, unfreeze: true, teacher: $teacher, distill_loss: mse}
      single-stage-qsd: {encoder: $student, unfreeze: true, teacher: $teacher, distill_loss: qsd}
