"""The commands of sketch-agg, one in each file."""
