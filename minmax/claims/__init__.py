"""The papers' claims, the rules that evaluate them on records, and the statistics that the rules use."""
