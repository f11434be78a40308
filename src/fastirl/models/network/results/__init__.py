"""What a network predicts at one theta: flows, skims, simulated trips and maps."""
