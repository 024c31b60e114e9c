# Frames and sound of each event in a long film. From the repository's root, run
#   python examples/make_data.py recordings && feedline preview examples/events.yaml
version: 1
source:
  spans:
    source:
      table:
        pattern: ../data/recordings/events.csv
        columns: {video: path, audio: path, start: start, end: end, label: label}
    field: [video, audio]
    start: start
    end: end
  declare: {label: class}
ops:
  - sample_frames: {count: 8, fps: 8}
  - random_resized_crop: {size: 112, scale: [0.5, 1.0]}
  - audio_crop: {seconds: 1, follows: video}
  - resample: {rate: 16000}
  - log_mel
