//! Asking a gRPC server for its types.

use std::collections::BTreeMap;

use countersign_gate::Effect;
use prost::Message;
use prost_reflect::DescriptorPool;
use prost_reflect::prost_types::FileDescriptorProto;

use super::{Call, Miss, exchange, pool_of};

/// The two have the same messages; many servers offer only the older.
const SERVICES: [&str; 2] = ["grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection"];

const MAX_FILES: usize = 1000;
const MAX_REPLY_BYTES: usize = 16 << 20;

#[derive(Message)]
struct Question {
    #[prost(string, optional, tag = "3")]
    file_by_filename: Option<String>,
    #[prost(string, optional, tag = "4")]
    file_containing_symbol: Option<String>,
}

#[derive(Message)]
struct Answer {
    #[prost(message, optional, tag = "4")]
    files: Option<Files>,
}

#[derive(Message)]
struct Files {
    #[prost(bytes = "vec", repeated, tag = "1")]
    encoded: Vec<Vec<u8>>,
}

/// The file that defines `service`, with all that it imports.
pub(super) async fn types(call: &Call<'_>, service: &str) -> Result<DescriptorPool, Miss> {
    let mut files = BTreeMap::new();
    let mut question = Question { file_containing_symbol: Some(service.into()), file_by_filename: None };
    for _ in 0..MAX_FILES {
        for encoded in ask(call, &question).await? {
            let file = FileDescriptorProto::decode(encoded.as_slice()).map_err(unreadable)?;
            files.insert(file.name().to_owned(), file);
        }
        let missing = files.values().flat_map(|file| &file.dependency).find(|name| !files.contains_key(*name));
        let Some(missing) = missing else {
            return pool_of(files.into_values().collect()).map_err(unreadable);
        };
        question = Question { file_by_filename: Some(missing.clone()), file_containing_symbol: None };
    }
    Err(unreadable(format!("they are in over {MAX_FILES} files")))
}

async fn ask(call: &Call<'_>, question: &Question) -> Result<Vec<Vec<u8>>, Miss> {
    for service in SERVICES {
        if let Some(reply) =
            exchange(call, &format!("{service}/ServerReflectionInfo"), question, MAX_REPLY_BYTES).await?
        {
            let wanted = question.file_containing_symbol.as_ref().or(question.file_by_filename.as_ref());
            let files = Answer::decode(reply.as_slice()).map_err(unreadable)?.files.map(|files| files.encoded);
            return files
                .ok_or_else(|| unreadable(format!("it does not know {}", wanted.map_or("them", String::as_str))));
        }
    }
    Err(Miss::upstream(
        Effect::DidNotHappen,
        "the server has no reflection; register the endpoint with a descriptor_set",
    ))
}

fn unreadable(why: impl ToString) -> Miss {
    Miss::upstream(Effect::DidNotHappen, "the server's types cannot be had by reflection").saying(why.to_string())
}
