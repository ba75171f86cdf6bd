//! Looks users up by city and by tag, and keeps one of those views inside the process.

use std::convert::Infallible;

use bucketry::{
    Cluster, FieldType, LocalCopy, Space, SpaceName, Storage, Update, View, ViewFunction, Views,
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
struct User {
    id: u64,
    city: String,
    tags: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Tagged {
    tag: String,
    user: u64,
}

const USERS: SpaceName<u64, User> = SpaceName::new("users");

fn tags_of(user: User) -> Result<impl Iterator<Item = Tagged>, Infallible> {
    Ok(user.tags.into_iter().map(move |tag| Tagged { tag, user: user.id }))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let storage = Storage::builder("rs1")
        .dir(dir.path())
        .listen("127.0.0.1:0")
        .space(Space::memory(USERS).key("id", FieldType::Int))
        .view_function(ViewFunction::new("tags_of", 1, tags_of))
        .start()
        .await?;
    Cluster::init([("rs1", [storage.address()])]).await?;
    let router = storage.router().await?;
    let users = router.space(USERS);
    for (id, city, tags) in [(1, "Oslo", "ski rust"), (2, "Lima", "rust"), (3, "Oslo", "jazz")] {
        let tags = tags.split(' ').map(String::from).collect();
        users.insert(User { id, city: city.into(), tags }).await?;
    }

    let views = Views::new(&router);
    views.create(View::new("by_city", USERS).key("city", FieldType::String)).await?;
    let by_tag = View::new("by_tag", USERS).function("tags_of", 1).key("tag", FieldType::String);
    views.create(by_tag).await?;
    views.wait("by_city").await?;
    println!("in Oslo: {:?}", views.get::<User>("by_city", "Oslo").await?);

    let copy = LocalCopy::view(&router, "by_tag").subscribe().await?;
    println!("tagged rust: {:?}", copy.get_all::<Tagged>("rust")?);
    users.update(3, &Update::new().set("tags", ["jazz", "rust"])).await?;
    copy.sync().await?;
    println!("after an update: {:?}", copy.get_all::<Tagged>("rust")?);

    Ok(storage.shutdown().await?)
}
