"""From Python to graphs: state into and out of a call, guards, side effects, branches and regions."""
