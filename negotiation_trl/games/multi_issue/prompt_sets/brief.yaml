# For small models on a CPU, which learn the format from a warm start and not from instructions.
buyer_system: ""
buyer_opening: &opening |
  Turns: {max_turns}. No deal: {no_deal}.
  {issues}
seller_system: ""
seller_opening: *opening
