//! Durable pub/sub on MongoDB.
