//! A collection whose queries go through the [`Link`], and so have deadlines.

use std::{ops::Range, sync::Arc, time::Duration};

use bson::{Document, RawDocument, RawDocumentBuf};
use futures::{FutureExt, TryStreamExt, future::BoxFuture};
use mongodb::{
    Database,
    options::{FindOptions, Hint, ReadConcern},
    raw_batch_cursor::{RawBatch, RawBatchCursor},
};

use super::{
    Result,
    link::{CALL_DEADLINE, Link, Pool},
    query::Keys,
};

#[derive(Clone)]
pub(super) struct Collection {
    link: Arc<Link>,
    name: Arc<str>,
}

impl Collection {
    pub fn new(link: &Arc<Link>, name: &str) -> Self {
        Self { link: link.clone(), name: name.into() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Makes any one call on the driver's collection.
    pub async fn call<T, Work>(
        &self,
        work: impl FnOnce(mongodb::Collection<RawDocumentBuf>) -> Work,
    ) -> Result<T>
    where
        T: Send + 'static,
        Work: Future<Output = mongodb::error::Result<T>> + Send + 'static,
    {
        self.link.call(|database| work(database.collection(&self.name))).await
    }

    pub fn find(&self, filter: Document) -> Find {
        Find { collection: self.clone(), filter, options: FindOptions::default() }
    }

    pub async fn find_one(&self, filter: Document) -> Result<Option<RawDocumentBuf>> {
        self.call(|it| async move { it.find_one(filter).await }).await
    }

    pub fn aggregate(&self, stages: impl IntoIterator<Item = Document>) -> Aggregate {
        let stages = stages.into_iter().collect();
        Aggregate { collection: self.clone(), stages, hint: None, deadline: CALL_DEADLINE }
    }

    /// Returns how many documents matched.
    pub async fn update_many(
        &self,
        filter: Document,
        update: Document,
        index: Keys,
    ) -> Result<u64> {
        let updated =
            self.call(|it| async move { it.update_many(filter, update).hint(index.hint()).await });
        Ok(updated.await?.matched_count)
    }

    /// Returns how many documents it deleted.
    pub async fn delete_many(&self, filter: Document, index: Keys) -> Result<u64> {
        let deleted =
            self.call(|it| async move { it.delete_many(filter).hint(index.hint()).await });
        Ok(deleted.await?.deleted_count)
    }

    /// An ordered insert stops at the first document that is refused. The deadline grows with the
    /// documents' size, since a person may publish a large file over a slow line.
    pub async fn insert_many(
        &self,
        documents: Vec<impl std::borrow::Borrow<RawDocumentBuf> + Send + Sync + 'static>,
        ordered: bool,
    ) -> Result<()> {
        const SLOWEST_BYTES_PER_SECOND: usize = 256 << 10;
        let bytes: usize = documents.iter().map(|it| it.borrow().as_bytes().len()).sum();
        let sending = Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let pool = self.link.pool();
        let collection = pool.database.collection::<RawDocumentBuf>(&self.name);
        let insert = async move { collection.insert_many(documents).ordered(ordered).await };
        self.link.call_holding(pool, CALL_DEADLINE + sending, bytes, insert).await.map(drop)
    }
}

pub(super) struct Find {
    collection: Collection,
    filter: Document,
    options: FindOptions,
}

macro_rules! find_options {
    ($($name:ident: $type:ty),*) => {
        impl Find {
            $(pub fn $name(mut self, value: $type) -> Self {
                self.options.$name = Some(value);
                self
            })*
        }
    };
}

find_options!(
    hint: Hint, sort: Document, projection: Document, limit: i64, skip: u64, batch_size: u32,
    read_concern: ReadConcern, show_record_id: bool
);

impl IntoFuture for Find {
    type Output = Result<Cursor>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { collection: Collection { link, name }, filter, options } = self;
        let find = move |database: Database| async move {
            database.collection::<Document>(&name).find(filter).with_options(options).batch().await
        };
        Cursor::open(link, CALL_DEADLINE, find).boxed()
    }
}

pub(super) struct Aggregate {
    collection: Collection,
    stages: Vec<Document>,
    hint: Option<Hint>,
    deadline: Duration,
}

impl Aggregate {
    pub fn hint(self, hint: Hint) -> Self {
        Self { hint: Some(hint), ..self }
    }

    pub fn within(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }
}

impl IntoFuture for Aggregate {
    type Output = Result<Cursor>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { collection: Collection { link, name }, stages, hint, deadline } = self;
        let aggregate = move |database: Database| async move {
            let options = mongodb::options::AggregateOptions::builder().hint(hint).build();
            let collection = database.collection::<Document>(&name);
            collection.aggregate(stages).with_options(options).batch().await
        };
        Cursor::open(link, deadline, aggregate).boxed()
    }
}

/// The documents of a query. Each further batch is a call with a deadline of its own.
pub(super) struct Cursor {
    link: Arc<Link>,
    deadline: Duration,
    /// Present while the server has more.
    rest: Option<(RawBatchCursor, Arc<Pool>)>,
    batch: Option<RawBatch>,
    /// Where the documents lie in the batch's bytes: those to come, and the current one.
    places: std::vec::IntoIter<Range<usize>>,
    current: Range<usize>,
}

impl Cursor {
    pub async fn open<Work>(
        link: Arc<Link>,
        deadline: Duration,
        query: impl FnOnce(Database) -> Work,
    ) -> Result<Self>
    where
        Work: Future<Output = mongodb::error::Result<RawBatchCursor>> + Send + 'static,
    {
        let pool = link.pool();
        let query = query(pool.database.clone());
        let (rest, batch, places, current) = Default::default();
        let mut cursor = Self { link, deadline, rest, batch, places, current };
        cursor.read_batch(pool, query).await?;
        Ok(cursor)
    }

    async fn read_batch(
        &mut self,
        pool: Arc<Pool>,
        source: impl Future<Output = mongodb::error::Result<RawBatchCursor>> + Send + 'static,
    ) -> Result<()> {
        let read = async move {
            let mut source = source.await?;
            Ok((source.try_next().await?, source))
        };
        let (batch, source) = self.link.call_on(pool.clone(), self.deadline, read).await?;
        let Some(batch) = batch else { return Ok(()) };
        let reply = batch.as_raw_document();
        let mut places = Vec::new();
        for document in batch.doc_slices()? {
            let bytes = document?.as_document().map_or(&[][..], RawDocument::as_bytes);
            let start = bytes.first().and_then(|first| reply.as_bytes().element_offset(first));
            places.extend(start.map(|start| start..start + bytes.len()));
        }
        self.rest = (reply.get_document("cursor")?.get_i64("id")? != 0).then_some((source, pool));
        (self.batch, self.places) = (Some(batch), places.into_iter());
        Ok(())
    }

    /// Moves to the next document. False at the end.
    pub async fn advance(&mut self) -> Result<bool> {
        loop {
            if let Some(place) = self.places.next() {
                self.current = place;
                return Ok(true);
            }
            self.batch = None;
            let Some((source, pool)) = self.rest.take() else { return Ok(false) };
            self.read_batch(pool, std::future::ready(Ok(source))).await?;
        }
    }

    /// Panics unless [`Self::advance`] has just returned true.
    pub fn current(&self) -> &RawDocument {
        let reply = self.batch.as_ref().expect("the cursor is on a document").as_raw_document();
        RawDocument::from_bytes(&reply.as_bytes()[self.current.clone()])
            .expect("these bytes were read as a document before")
    }

    /// All of the documents, parsed.
    pub async fn documents(mut self) -> Result<Vec<Document>> {
        let mut documents = Vec::new();
        while self.advance().await? {
            documents.push(self.current().try_into()?);
        }
        Ok(documents)
    }
}
