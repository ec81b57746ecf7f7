description: The paper's F2L. DeiT-S learns from DINOv2-B on ImageNet and then on GTA5.
extends: gta5-f2f
vars:
  imagenet: data/imagenet/train
  student: deit_small_distilled_patch16_224_no_token
stages:
  proxy_cache:
    run: build
    spec: paper-proxy
    teacher: $teacher
    images: $imagenet
  proxy:
    run: distill
    cache: $proxy_cache
    student: $student
    epochs: 25
    batch_size: 512
    lr: 5.0e-4
    warmup_steps: 0
    warm_start: false
    corrupt: 0
    held_out: 0
  encoder:
    init: $proxy
