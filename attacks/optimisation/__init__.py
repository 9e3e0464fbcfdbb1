"""The search for samples that explain an update: its loop, distances and priors."""
