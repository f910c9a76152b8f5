"""What only scripts that were written for TRL's `DPOTrainer` need: its data sets, predictions and TR-DPO."""
