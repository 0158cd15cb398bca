"""The LLVM target: vector code for the CPU."""
