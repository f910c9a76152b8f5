"""Fine-tuning: SFT and Bregman preference optimization on the packed scoring core."""
