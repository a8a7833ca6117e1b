"""Reading and editing FX graphs: what the frontend, the passes and the partitioner share."""
