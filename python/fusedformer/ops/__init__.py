"""One file per op: its public function, checks, allocation and gradients, for all backends."""
