# The paper's F-EMNIST set-up with the default mechanism, at 0.08 bits per parameter.
task: emnist
total_rounds: 1500
clients_per_round: 100
noise_multiplier: 0.5
delta: 0.000294117647  # One over the 3,400 writers.
compression_rate: 100
num_bits: 8
adaptive_clip: true
l2_clip: 0.1
client_learning_rate: 0.01
client_batch_size: 20
server_learning_rate: 1.0
server_momentum: 0.9
rounds_per_eval: 50
