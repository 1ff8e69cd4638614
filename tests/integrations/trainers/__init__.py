"""Real Trainer and SFTTrainer scripts, through the switch."""
