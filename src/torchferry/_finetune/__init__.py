"""`finetune` and `report`: from labelled rows to a classifier, and on to a verdict."""
