//! What must hold on every supported server. These also run on MongoDB 7.0, and through `mongos`.

mod batches;
mod canaries;
mod checkpoints;
mod delivering;
mod discovering;
mod indexes;
mod library;
mod ordering;
mod outages;
mod versions;
