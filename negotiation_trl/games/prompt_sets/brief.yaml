# For small models on a CPU, which learn the format from a warm start and not from instructions.
buyer_system: ""
buyer_opening: "{opening}"
seller_system: ""
seller_opening: "{opening}"
