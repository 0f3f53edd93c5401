"""`dccl data audit`: wrong labels and near-copies, from the embeddings of a cache."""
