"""Every layer, command and format on a tiny and a large input, each beside a peer or a bound."""
