"""Result files in; tables, figures and the report out."""
