# Plans the run from the data and the machine, keeps its best checkpoint, and stops by itself.
auto: true
