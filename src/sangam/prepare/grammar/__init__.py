"""From a request's schemas, tools and other constraints to one grammar for llguidance."""
