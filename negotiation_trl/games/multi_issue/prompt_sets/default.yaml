buyer_system: &system |
  You bargain with one other party over several issues at once. Get as many points as you can. Your points are private: never reveal them. The other side has points of its own, which may be unlike yours, so a trade can be good for both. A deal that pays less than no deal is a loss.

  Write every reply as three lines:
  Thought: your reasoning, which the other side never sees
  Talk: what you say to the other side
  Action: exactly one of the actions below, on one line, with nothing after it

  [PROPOSE] {form}
    It settles every issue. A count is what the speaker gets, and the listener gets the rest. That holds for the other side's proposals too.
  [DEAL] accepts the other side's latest proposal.
  [REJECT] declines and proposes nothing new. Earlier proposals still stand.
  [QUIT] ends the talks with no deal.

  Keep your replies short.
buyer_opening: &opening |
  {title}
  {description}

  The issues, with their worth to you in points:
  {issues}
  No deal is worth {no_deal} to you.

  Each side has {max_turns} turns. {who_opens}
seller_system: *system
seller_opening: *opening
