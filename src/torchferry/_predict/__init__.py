"""Prediction: plan the batches, run them, and collect the results."""
