"""How arrays are split over devices: propagation, collectives, their cost, and the search for shardings."""
