//! Publishes a file or a pipe in bounded memory, and says how far it came.

use std::{
    fs::File,
    io::{Read, Seek, stdin},
    path::Path,
};

use serde::Serialize;
use tokio::sync::mpsc;

use super::{Encoder, Failure};
use crate::{
    Error,
    cli::output::{counted, progress},
};

#[derive(Default, Serialize)]
pub struct Tally {
    pub published: u64,
    /// Their ids were stored already.
    pub repeated: u64,
}

/// The input, and for a file that can be read twice the number of its events, all checked.
fn open(encoder: &Encoder, path: &Path) -> Result<(Box<dyn Read + Send>, Option<u64>), Failure> {
    if path == "-" {
        return Ok((Box::new(stdin()), None));
    }
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Ok((Box::new(file), None));
    }
    let bar = progress("Checking", Some(metadata.len()));
    let count = encoder.read(bar.wrap_read(&file), u64::MAX, |_| Ok(()))?;
    file.rewind()?;
    Ok((Box::new(file), Some(count)))
}

pub async fn publish_file(encoder: Encoder, path: &Path) -> Result<Tally, Failure> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    let opened = tokio::task::block_in_place(|| open(&encoder, path));
    let (input, total) = opened.map_err(|error| format!("{name}: {error}; nothing was stored"))?;
    let (store, own_ids) = (encoder.store.clone(), encoder.id.is_some());
    let (sender, mut chunks) = mpsc::channel(1);
    // A thread of its own: the runtime would wait at exit for one of its own that reads a pipe.
    std::thread::spawn(move || {
        let send = |chunk| sender.blocking_send(Ok(chunk)).map_err(|_| "stopped".into());
        if let Err(problem) = encoder.read(input, total.unwrap_or(u64::MAX), send) {
            sender.blocking_send(Err(problem)).ok();
        }
    });
    let (mut tally, bar) = (Tally::default(), progress("Publishing", total));
    while let Some(chunk) = chunks.recv().await {
        let before = counted(bar.position(), "event");
        let chunk =
            chunk.map_err(|problem| format!("{name}: {problem}; stored the {before} before it"))?;
        // Once a line is inserted, the last one would be stored again under a new id.
        if own_ids && let Some(place) = store.first_reused_id(&chunk).await? {
            let reused = Error::EventIdReused(chunk[place].id().clone());
            return Err(format!("{name}: {reused}; stored the first {before}").into());
        }
        let results = store.insert_events(&chunk).await.map_err(|error| {
            format!("{error}; stored the first {before}, and perhaps up to {} more", chunk.len())
        })?;
        let (mut refused, mut first_refusal) = (0, None);
        for result in results {
            match result {
                Ok(true) => tally.published += 1,
                Ok(false) => tally.repeated += 1,
                Err(error) => {
                    (refused, first_refusal) = (refused + 1, first_refusal.or(Some(error)))
                }
            }
        }
        bar.inc(chunk.len() as u64);
        if let Some(error) = first_refusal {
            let tried = counted(bar.position(), "event");
            return Err(format!("{error}; stored the first {tried} but for {refused}").into());
        }
    }
    Ok(tally)
}
