"""The variants in the DCCL paper's appendix. It only names them, so the definitions are ours."""
