"""What several tools need: models, texts, devices, clocks, results and figures."""
