"""Choosing a device, moving to it, and running code written for another one."""
