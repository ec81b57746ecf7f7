description: >-
  Cached views, compression and GKD's ablations on CamVid (labelled by Brostow et al.), from train to day
  and dusk. Sized for two CPU cores.
vars:
  camvid: data/camvid
  photos: data/photos
  teacher: dinov2_vits14
  student: deit_tiny_patch16_224
  candidates: [deit_small_patch16_224, dino_vits16, vit_small_patch16_224.augreg_in21k_ft_in1k]
  best_student: deit_small_patch16_224
  cnn: resnet18
  source: $camvid/train
  steps: 200
  long_steps: 800
  seeds: [0, 1, 2]
stages:
  cache: &cache {run: build, teacher: $teacher, images: $source, size: 168, patch: 14}
  other_cache:
    <<: *cache
    variants:
      1-view: {views: 1}
      4-views-fp16: {views: 4, codec: fp16}
      4-views-compact: {views: 4, codec: compact}
      4-views-masked: {views: 4, codec: fp16, masked_views: 2}
  best_cache: {<<: *cache, views: 16}
  proxy_cache: {<<: *cache, images: $photos, views: 4}

  proxy: {run: distill, corrupt: 0, cache: $proxy_cache, student: $student, steps: $steps}
  headline:
    <<: &distill {run: distill, corrupt: 0, cache: $cache, student: $student, steps: $steps}
    grid: {seed: $seeds}
    variants:
      gkd: {}
      gkd-after-proxy: {init: $proxy}
  live:
    <<: [{run: distill, corrupt: 0, student: $student, steps: $steps}, *cache]
    grid: {seed: $seeds}
  ablation:
    <<: *distill
    variants:
      1-view: {cache: $other_cache.1-view}
      4-views-fp16: {cache: $other_cache.4-views-fp16}
      4-views-compact: {cache: $other_cache.4-views-compact}
      4-views-masked: {cache: $other_cache.4-views-masked, mask_target: masked}
      mse: {loss: mse}
      muon: {optimiser: muon}
      random-heads: {warm_start: false}
      long: {steps: $long_steps}
      long-random-heads: {steps: $long_steps, warm_start: false}
      cnn: {student: $cnn}
  candidate:
    <<: &fast {run: distill, corrupt: 0, optimiser: muon, loss: mse, mask_weight: 0}
    cache: $cache
    steps: 150
    grid: {student: $candidates}
  best: {<<: *fast, cache: $best_cache, student: $best_student, steps: 600}

  seeded_probe:
    <<: &probe {run: segment, data: $source, val: $camvid/val, ignore_label: 11, head: linear, crop: 168, patch: 14,
                image_size: 168, steps: 400, val_every: 400, corrupt: 0, inference: windows}
    grid: {seed: $seeds}
    variants:
      teacher: {encoder: $teacher}
      undistilled: {encoder: $student}
      cached: {encoder: $headline}
      live-teacher: {encoder: $live}
      1/16-of-labels: {encoder: $headline.gkd, label_fraction: 1/16}
      best-undistilled: {encoder: $best_student}
      best: {encoder: $best}
  probe:
    <<: *probe
    variants:
      ablation: {encoder: $ablation}
      cnn-undistilled: {encoder: $cnn}
      fine-tuned: {encoder: $student, unfreeze: true, encoder_lr_scale: 0.01}
      single-stage: {encoder: $student, unfreeze: true, encoder_lr_scale: 0.01, teacher: $teacher}
  candidate_probe: {<<: *probe, encoder: $candidate}
  decoder:
    <<: *probe
    head: mask2former-lite
    steps: 3000
    val_every: 1000
    variants:
      best: {encoder: $best}

  seeded: {run: eval, model: $seeded_probe, data: &domains [$camvid/day, $camvid/dusk]}
  single: {run: eval, model: $probe, data: *domains}
  mask2former: {run: eval, model: $decoder, data: *domains}
