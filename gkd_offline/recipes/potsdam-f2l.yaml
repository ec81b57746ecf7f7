description: The paper's F2L from Potsdam's RGB tiles to the IRRG tiles of Potsdam and Vaihingen.
extends: gta5-f2l
vars:
  potsdam: data/potsdam
  vaihingen: data/vaihingen
  source: potsdam:$potsdam:train
  targets: [potsdam-irrg=potsdam:$potsdam:val-irrg, vaihingen:$vaihingen]
stages:
  source_cache:
    window: 512  # The 24 training tiles make 3,456 windows, and 30 epochs of their 10 views make 8,100 steps.
