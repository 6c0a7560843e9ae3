CREATE TABLE accounts (
    id text PRIMARY KEY,
    version bigint NOT NULL DEFAULT 0,
    balance bigint NOT NULL DEFAULT 0
);
