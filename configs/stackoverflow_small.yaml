# Next-word prediction with a small model, for a table of a few thousand users' sentences:
#   sketch-agg train --config=configs/stackoverflow_small.yaml --data=sentences.jsonl.gz
task: stackoverflow

vocabulary_size: 2000
embedding_size: 32
embedding_scale: 2
lstm_size: 48
max_client_examples: 32

noise_multiplier: 0.3
compression_rate: 10
clients_per_round: 100
total_rounds: 195
rounds_per_eval: 39

l2_clip: 0.5
client_learning_rate: 1.0
client_batch_size: 32
server_learning_rate: 0.7
