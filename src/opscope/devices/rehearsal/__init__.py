"""Running a script on the CPU while tracking where each tensor would live on another device."""
