"""Every private torch API that opscope uses. Each accessor gives None where torch lacks it."""
