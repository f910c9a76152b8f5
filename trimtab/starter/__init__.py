"""`trimtab init`: a first recipe for a data file and this machine."""
