from torchferry.callbacks._stopping import BestWeights as BestWeights  # Old pickles name it here.
