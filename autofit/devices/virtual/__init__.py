"""A virtual GPU: the CUDA build of torch on a library that counts memory and computes nothing."""
