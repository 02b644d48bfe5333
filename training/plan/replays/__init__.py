"""Plans to train steps of a run again: for a step that is not kept, a question asked later, or lost files."""
