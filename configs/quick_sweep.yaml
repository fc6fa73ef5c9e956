# A small sweep on the embedded digits, which gives every figure of the report:
#   sketch-agg sweep configs/quick_sweep.yaml && sketch-agg report runs/quick_sweep
task: digits
total_rounds: 40
rounds_per_eval: 2
clients_per_round: 50

grid:
  seed: [0, 1]
points:
  # Accuracy against r and against z. Each point takes the fewest bits that are safe.
  - {noise_multiplier: [0.25, 0.5, 1], compression_rate: [1, 5, 20, 80]}
  # More bits than that, and fewer.
  - {noise_multiplier: 0.5, compression_rate: 20, num_bits: [7, 12]}
  - {noise_multiplier: 0.5, compression_rate: 80, num_bits: 6}
  # A larger cohort.
  - {noise_multiplier: 1, compression_rate: [1, 20], clients_per_round: 100}
