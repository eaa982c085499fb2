"""The inputs: their structure, their values and their place in memory."""
