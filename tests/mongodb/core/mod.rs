//! What must hold on every supported server. These also run on MongoDB 7.0.

mod delivering;
