"""What a run made, for use without it: a model, or its episodes as a dataset."""
