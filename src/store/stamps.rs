//! Checks that the server stamps `sequence`, on which the order of events and every cursor rest.
//!
//! MongoDB puts its own time in place of an empty timestamp. Some servers that speak its protocol
//! store the empty one, and their events would never be delivered.

use bson::{Timestamp, doc, rawdoc};
use mongodb::options::WriteConcern;

use super::{Error, Result, Store};
use crate::model::new_uuid;

impl Store {
    /// Asks the server the first time, and remembers the answer.
    pub(crate) async fn require_stamps(&self) -> Result<()> {
        let stamps = self.server_stamps.get_or_try_init(async || match self.try_a_stamp().await {
            // A user who may only publish must still be able to.
            Err(Error::Unauthorized(_)) => Ok(true),
            // Only a failover loses the document, and then the server is a real replica set.
            answer => answer.map(|stamp| stamp.is_none_or(|stamp| stamp.time > 0)),
        });
        if *stamps.await? { Ok(()) } else { Err(Error::NoStamps) }
    }

    /// The stamp that a new document gets, unless the document is lost. Uses `workers`, where nothing
    /// reads the document and the TTL index removes one that is left.
    pub(super) async fn try_a_stamp(&self) -> Result<Option<Timestamp>> {
        let (id, empty) = (new_uuid(), Timestamp { time: 0, increment: 0 });
        let expiry = self.now().saturating_add_millis(60_000);
        let probe = rawdoc! {"_id": id.as_str(), "sequence": empty, "expiresAt": expiry};
        let stored = self.workers.call(|workers| async move {
            workers.insert_one(probe).write_concern(WriteConcern::nodes(1)).await?;
            workers
                .find_one_and_delete(doc! {"_id": id})
                .write_concern(WriteConcern::nodes(1))
                .await
        });
        Ok(stored.await?.and_then(|probe| probe.get_timestamp("sequence").ok()))
    }
}
